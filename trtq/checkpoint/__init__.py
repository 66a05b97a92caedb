"""Reading a Hugging Face checkpoint. These modules report what is stored, and decide nothing."""

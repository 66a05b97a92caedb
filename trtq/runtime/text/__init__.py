"""From text and chats to tokens, and back."""

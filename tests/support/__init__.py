"""What the tests share with each other, and with the scripts that check trtq elsewhere."""

"""The check that a bundle passes on a card before it generates there. See docs/verification.md."""

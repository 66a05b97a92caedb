"""Only what stored bundles import. These names never move."""

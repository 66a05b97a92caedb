"""Resolve constraints.txt, and each extra alone at both ends of its ranges, as a user would.

python scripts/check_resolution.py
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from devtools.resolution import check_all

if __name__ == "__main__":
    sys.exit(check_all())

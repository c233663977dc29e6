"""What the cluster tests stand on. Run them with `scripts/test-cluster`."""

import os
import secrets
from pathlib import Path

ROOT = Path(__file__).parents[3]
TOOLS = Path(os.environ["CLUSTER_TOOLS"])
PROGRAMS = Path(os.environ["CLUSTER_PROGRAMS"])

API_KEY = f"e2b_{secrets.token_hex(20)}"
STORE_KEY_ID = "sandboxd"
STORE_SECRET = secrets.token_hex(20)

"""What the scripts share. Importing it lets them run from a checkout in which nothing is built."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
if str(ROOT) not in sys.path:
    sys.path.insert(1, str(ROOT))

# First calls are timed and counted, and a user's own programs should not be pushed out.
os.environ["XOPS_CACHE_DIR"] = ""

# Several frameworks share one card here, so none may take it whole.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("GLOG_minloglevel", "2")

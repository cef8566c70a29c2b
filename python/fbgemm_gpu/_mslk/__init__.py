"""The modules of `mslk`. The companion's `mslk.py` names this folder as its path, so they import us absolutely."""

"""Every folder is small enough to take in at a glance."""

import subprocess
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MOST_FILES = 16


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone, to know which files are tracked")
def test_no_folder_has_more_than_sixteen_files():
    tracked = subprocess.check_output(["git", "ls-files", "-z"], cwd=ROOT, text=True).split("\0")
    counts = Counter(str(Path(name).parent) for name in tracked if name)
    crowded = {folder: count for folder, count in counts.items() if count > MOST_FILES}
    assert crowded == {}, "split each of these into folders that are named for their jobs"

import re
import subprocess
import sys
from pathlib import Path


def test_a_mutated_file_gives_a_batch_or_a_refusal():
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.fuzz_files", "0", "1500"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    read, refused = map(int, re.findall(r"\d+", done.stdout))
    assert min(read, refused) > 100

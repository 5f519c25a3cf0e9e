"""Stops a run at 20 random moments, and compares its weights with those of an unbroken run.

usage: kill.py PREFIX FUSEC MODEL
"""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

prefix, fusec, model = sys.argv[1:]
data, checkpoint = Path(f"{prefix}.csv"), f"{prefix}.killed"

header = ",".join(["label", *(f"pixel{i}" for i in range(24))])
rows = [",".join(map(str, [i % 3, *random.randbytes(24)])) for i in range(5000)]
data.write_text("\n".join([header, *rows]))
command = [fusec, model, "--data", str(data), "--device", "cpu", "--epochs", "1000000"]


def saved_step() -> int:
    raw = Path(checkpoint).read_bytes()
    metadata = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])["__metadata__"]
    return int(metadata["step"])


step = 0
for stop in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT] * 5:
    with subprocess.Popen([*command, "--checkpoint", checkpoint], stdout=subprocess.PIPE) as run:
        assert run.stdout
        next(line for line in run.stdout if line.startswith(b"epoch"))
        time.sleep(random.uniform(0, 0.03))
        run.send_signal(stop)
        run.stdout.read()
    assert run.returncode == (-stop if stop == signal.SIGKILL else 128 + stop), run.returncode
    assert saved_step() > step
    step = saved_step()

command += ["--steps", str(step + 10), "--save"]
subprocess.run([*command, f"{prefix}.a", "--checkpoint", checkpoint], check=True)
subprocess.run([*command, f"{prefix}.b"], check=True, stdout=subprocess.DEVNULL)
assert Path(f"{prefix}.a").read_bytes() == Path(f"{prefix}.b").read_bytes()

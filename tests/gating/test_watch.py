"""`opcov gate --watch`, on the real torchax."""

import signal
import subprocess

import psutil
from helpers import COMMAND, opcov


def test_it_gates_each_save_and_leaves_no_process(torchax_checkout, tmp_path):
    file = torchax_checkout / "torchax/ops/jaten.py"
    original = file.read_text()
    process = subprocess.Popen(
        [*COMMAND, "gate", "--watch", "--no-guides", "--out", tmp_path / "out"],
        cwd=torchax_checkout,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    def after_saving(text, until="Watching"):
        if text:
            file.write_text(text)
        lines = []
        for line in process.stdout:
            lines.append(line)
            if line.startswith(until):
                break
        return "".join(lines)

    try:
        assert "No code of torchax differs" in after_saving(None)
        wrong = original.replace("return jnp.hypot(input, other)", "return jnp.hypot(input, 1)")
        printed = after_saving(wrong)
        assert 0 <= printed.index("First failure: torch.hypot(") < printed.index("The gate fails")
        # A save in the middle of a gate abandons it, and its report.
        after_saving(f"{wrong}\n", until="First failure")
        assert "does not parse" in after_saving(f"{original}def (")
        assert not (tmp_path / "out/gate.json").exists()
        assert "The gate passes" in after_saving(original)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    finally:
        process.kill()
    _, alive = psutil.wait_procs(family, timeout=10)
    assert family
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []


def test_it_does_not_watch_a_baseline(torchax_checkout):
    done = opcov("gate", "--watch", "--baseline", "b.json", cwd=torchax_checkout)
    assert (done.returncode, done.stdout) == (2, "")
    assert "--baseline does not go with --watch" in done.stderr

"""What comes before a command's work."""

import os


def test_ctrl_c_during_the_imports_prints_no_traceback(project):
    project.write("slow/click.py", "import signal; signal.raise_signal(signal.SIGINT)")
    env = os.environ | {"PYTHONPATH": str(project.folder / "slow")}
    assert project.run("status", env=env, status=130).stderr == ""

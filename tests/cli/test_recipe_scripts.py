"""egs/*/run.sh: generation, option parsing and the stage blocks."""

import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, get_venv_environment

# Logs its arguments on one line, separated by tabs, with the content of each --config file that is a descriptor.
MOCK_SSLKD = r"""#!/usr/bin/env bash
for argument; do
  [[ $argument == /dev/fd/* ]] && argument=$(<"$argument")
  printf '%s\t' "$argument"
done >>calls
echo >>calls
[[ $3 != "${FAILING_STAGE:-none}" ]] || exit 5
if [[ ${BLOCK:-} ]]; then
  trap 'kill $!; echo terminated; exit 143' TERM
  sleep 60 >/dev/null &
  echo started
  wait
fi
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A copy of TIMIT's run.sh, in a checkout with a space in its path and a mock bin/sslkd."""
    checkout = tmp_path / "a checkout"
    shutil.copytree(ROOT / "egs", checkout / "egs", ignore=shutil.ignore_patterns("exp"))
    (checkout / "bin").mkdir()
    (checkout / "bin/sslkd").write_text(MOCK_SSLKD)
    (checkout / "bin/sslkd").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    return checkout / "egs/timit/run.sh"


def run_script(script, *arguments, expected_status=0, **keywords):
    """Return the arguments of each call of the mock sslkd."""
    Path("calls").write_text("")
    process = subprocess.run([script, *arguments], capture_output=True, text=True, **keywords)
    assert process.returncode == expected_status, process.stderr
    return [line.split("\t")[:-1] for line in Path("calls").read_text().splitlines()]


def get_option_values(call, name):
    return [call[index + 1] for index, argument in enumerate(call) if argument == name]


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/make_recipes.py"))["generate_files"]().items():
        assert path.read_text() == text, "run: make docs"


@pytest.mark.parametrize(
    ("arguments", "expected_stages"),
    [
        ([], "07"),
        (["--stage=3", "--stop_stage", "4"], "34"),
        (["--stage", "1", "--STAGE", "6"], "67"),
        (["--dry-run", "False", "--stop-stage=0"], "00"),
    ],
)
def test_adjacent_stages_are_one_call(script, arguments, expected_stages):
    user_options = ["--timit", "my corpus/*", "--set=student.hidden=8", "--join", ""]
    calls = run_script(script, *arguments, *user_options)
    assert [call[:5] for call in calls] == [["run", "--stage", expected_stages[0], "--stop-stage", expected_stages[1]]]
    assert all(call[-5:] == user_options and get_option_values(call, "--exp") == ["exp/timit"] for call in calls)


@pytest.mark.parametrize("arguments", [["-h"], ["--help"], ["--dry-run"], ["--dry_run", "true"], ["--dry-run=yes"]])
def test_help_and_dry_run_are_one_call(script, arguments):
    (call,) = run_script(script, "--timit=corpus", *arguments)
    assert {"--help", "--dry-run=true", "--dry-run=yes"} & set(call)


@pytest.mark.parametrize("arguments", [[], ["--stage=8"], ["--stage=x"], ["--stage"], ["--stage=3", "--stop-stage=2"]])
def test_usage_errors_run_nothing(script, arguments):
    assert run_script(script, *arguments, expected_status=2) == []


def test_user_commands_run_between_stages_until_one_fails(script, monkeypatch):
    script.write_text(
        script.read_text().replace("if [ $stage -le 2 ]", 'sslkd info "$data" "$exp"\nif [ $stage -le 2 ]')
    )
    Path("link.sh").symlink_to(script)
    monkeypatch.setenv("FAILING_STAGE", "2")
    calls = run_script("./link.sh", "--exp", "my exp", "--stage=1", expected_status=5)
    assert [call[:3] for call in calls] == [
        ["run", "--stage", "1"],
        ["info", "my exp/data", "my exp"],
        ["run", "--stage", "2"],
    ]


@pytest.mark.parametrize(
    ("old", "new", "expected_calls"),
    [
        ("  run_stage 3\n", "  sslkd info\n  run_stage 3\n", ["0 2", "", "3 7"]),
        ("  run_stage 3\n", "  run_stage 3\n  (sslkd info)\n", ["0 3", "", "4 7"]),
        ("  run_stage 3\n", "  run_stage 3; sslkd info\n", ["0 3", "", "4 7"]),
        ("  run_stage 3\n", "  : run_stage 3\n", ["0 2", "4 7"]),
        ("if [ $stage -le 5 ]", "if false && [ $stage -le 5 ]", ["0 4", "6 7"]),
    ],
)
def test_an_edit_separates_the_stages_around_it(script, old, new, expected_calls):
    script.write_text(script.read_text().replace(old, new))
    assert [" ".join(call[2:5:2]) for call in run_script(script, "--timit=corpus")] == expected_calls


def test_cmd_sh_in_the_working_directory_replaces_the_recipes(script):
    (script.parent / "cmd.sh").write_text("train_cmd='run.pl -a'; cuda_cmd=queue.pl")
    (call,) = run_script(script, "--stage=7")
    assert get_option_values(call, "--cmd") + get_option_values(call, "--train-cmd") == ["run.pl -a", "queue.pl"]
    Path("cmd.sh").write_text("train_cmd=slurm.pl$UNSET_VARIABLE; false")
    (call,) = run_script(script, "--stage=7")
    assert get_option_values(call, "--cmd") + get_option_values(call, "--train-cmd") == ["slurm.pl"]


def test_every_stage_reads_conf_and_then_a_piped_config(script):
    conf = script.parent / "conf"
    (conf / "mfcc.conf").write_text("--dither=0\n")
    script.write_text(script.read_text().replace("  run_stage 7", "  true\n  run_stage 7"))
    calls = run_script(script, "--stage=6", "--config=/dev/stdin", input="seed: 3")
    assert [get_option_values(call, "--config") for call in calls] == [[str(conf / "run.yaml"), "seed: 3"]] * 2
    assert get_option_values(calls[0], "--mfcc-config") == [str(conf / "mfcc.conf")]


def test_sigterm_reaches_the_running_stage(script, monkeypatch):
    monkeypatch.setenv("BLOCK", "1")
    with subprocess.Popen([script, "--timit=corpus"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "started\n"
        process.terminate()
        assert process.stdout.read() == "terminated\n"
    assert process.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("corpus", ["timit", "librispeech", "iban"])
def test_conf_does_not_override_a_preset(cli, corpus):
    arguments = [f"--{corpus}=corpus", "--exp=exp", "--preset=paper", "--dry-run"]
    command = [ROOT / "egs" / corpus / "run.sh", *arguments]
    process = subprocess.run(command, env=get_venv_environment(), capture_output=True, text=True)
    assert process.stdout == cli("run", *arguments, *["--methods=ctc"] * (corpus == "iban")).out

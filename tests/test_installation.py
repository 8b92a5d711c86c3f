import site
import subprocess
import sys
import tomllib
import venv

import yaml

import tiny_models
from ggufmake import paths
from ggufmake.llama import pin
from workfolder import WorkFolder


def test_a_wheel_runs_the_job_with_no_config_among_awkward_paths(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=paths.WORKFLOW, check=True
    )
    home = tmp_path / "an environment"
    venv.create(home)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, *tmp_path.glob("*.whl")], check=True)
    # Borrows the dependencies, but not the link to the checkout, which is a .pth file of its own.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])
    work = WorkFolder(tmp_path / "作業 'folder' $HOME")
    work.env.pop("PYTHONPATH", None)
    name = '私の "model" it\'s; $(touch x) v1.5'
    source = tiny_models.llama(tmp_path / "{a} source" / name, width=320)

    output = work.make("quantize", source, "Q4_K_M", "-j2", "--verbose", program=[home / "bin/ggufmake"])
    assert str(home) in output and f"models/gguf/{name}-q4_k_m.gguf:" in output
    assert "fell back" in output and "tokens at" in output
    assert "q4_K needs a width that divides by 256" in (work / f"models/reports/{name}/q4_k_m.stats.txt").read_text()
    assert sorted(path.name for path in work.path.iterdir()) == [".snakemake", "models"]


def test_a_missing_compiler_gets_a_message_that_says_what_to_install(work, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / pin.package().name).symlink_to(pin.package())
    work.env |= {"GGUFMAKE_CACHE": str(tmp_path / "cache"), "CXX": "no-such-compiler"}
    assert "apt install build-essential" in work.refuse(paths.LLAMA_CPP.format(part="library"))


def test_the_conda_environment_has_what_the_jobs_import():
    *programs, pip = yaml.safe_load((paths.WORKFLOW / "envs/conda.yaml").read_text())["dependencies"]
    needed = tomllib.loads((paths.WORKFLOW / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {entry for entry in needed if not entry.startswith(("snakemake", "torch"))} <= {*programs, *pip["pip"]}

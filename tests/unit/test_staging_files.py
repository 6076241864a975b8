"""Which files are fetched, and how the files that describe envs and models are read."""

import json

import pytest

from hpckit.environments.requirements import read_requirements, wheel_folder_states
from hpckit.environments.sources import read_conda_source
from hpckit.errors import InputError
from hpckit.hub.cache import File
from hpckit.hub.file_filter import choose
from hpckit.spec.experiment import Experiment
from hpckit.spec.load import Overrides, load_file
from hpckit.spec.problems import Problems
from hpckit.spec.repos import Repo


@pytest.mark.parametrize(
    ("kept", "skipped"),
    [
        ("config.json model.safetensors", "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model.pth"),
        ("pytorch_model.bin", "tf_model.h5 onnx/model.onnx model.onnx"),
        ("tf_model.h5", ""),
        ("onnx/model.onnx onnx/model.onnx_data", ""),
        ("model.gguf mmproj.safetensors", ""),
        ("flax_model.msgpack adapter_model.bin", ""),
        ("original/dit.pth ae.safetensors", ""),
        ("model-00001-of-00001.safetensors", "consolidated.safetensors"),
        ("consolidated.safetensors", "consolidated.00.pth"),
        (
            "model-00001-of-00002.safetensors model.safetensors.index.json original/params.json",
            "pytorch_model-00001-of-00003.bin pytorch_model.bin.index.json original/consolidated.00.pth",
        ),
        ("model.safetensors 2_Dense/pytorch_model.bin mm_projector.bin", "openvino/openvino_model.bin"),
        ("adapter_model.safetensors pytorch_model.bin", "adapter_model.bin"),
        ("unet/diffusion_pytorch_model.fp16.safetensors unet/diffusion_pytorch_model.bin", ""),
    ],
)
def test_duplicates_are_skipped_but_never_the_only_weights(kept, skipped):
    files = [File(path, 10, "") for path in f"{kept} {skipped}".split()]
    assert [file.path for file in choose(Repo("model", "a/b"), files)] == kept.split()
    assert choose(Repo("model", "a/b", include=("*",)), files) == choose(Repo("dataset", "a/b"), files) == files


def load(folder, text):
    (folder / "exp.yaml").write_text(f"run: x\n{text}")
    problems = Problems()
    experiment, _ = load_file(folder / "exp.yaml", Overrides(), problems)
    problems.raise_if_any()
    return experiment


@pytest.mark.parametrize(
    "text", ["a/b@1.10", "[{repo: a/b, revision: 1.10}]", "\n  repo: https://huggingface.co/a/b/\n  revision: '1.10'"]
)
def test_forms_of_a_model(tmp_path, text):
    experiment = load(tmp_path, f"models: {text}")
    assert experiment.repos == [Repo("model", "a/b", "1.10")]
    assert Experiment.from_json(json.loads(json.dumps(experiment.to_json()))) == experiment


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("models: [../../etc]", "not the name of a model"),
        ("models: [{repo: a/b, revision: ../x}]", "not a branch"),
        ("models: [{name: a/b}]", "Did you mean `repo`?"),
        ("models: [{repo: a/b, config: x}]", "unknown key 'config'"),
        ("datasets: [{repo: a/b, source: kaggle}]", "huggingface or modelscope"),
        ("models: ['${size}']", "no var called size"),
        ("conda: requirements.txt", "`venv: requirements.txt`"),
        ("venv: environment.yml", "`conda: environment.yml`"),
        ("venv: poetry.lock", "cannot build"),
    ],
)
def test_mistakes_in_an_experiment(tmp_path, text, said):
    with pytest.raises(InputError, match=r"exp\.yaml:2: ") as raised:
        load(tmp_path, text)
    assert said in str(raised.value)


def test_an_environment_file(tmp_path):
    (tmp_path / "more.txt").write_bytes("tqdm \\\r\n  --hash=sha256:0  # why\r\n".encode("utf-16"))
    (tmp_path / "env.yml").write_text(
        "channels: [conda-forge, nodefaults]\ndependencies:\n- python=3.10\n- pywin32  # [win]\n- numpy  # [not win]\n"
        "- pip:\n  - -r more.txt\n  - -e .\n  - -e git+https://example.org/x.git#egg=x\nprefix: /old"
    )
    (tmp_path / "setup.py").touch()
    source = read_conda_source(tmp_path / "env.yml")
    assert (source.channels, source.conda) == (["conda-forge"], ["python=3.10", "numpy"])
    assert [line.split() for line in source.pip.lines] == [
        ["tqdm", "--hash=sha256:0"],
        ["git+https://example.org/x.git#egg=x"],
    ]
    assert [(package.path, package.is_editable) for package in source.pip.local] == [(tmp_path, True)]
    assert source.pip.editable_clones == ["git+https://example.org/x.git#egg=x"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("dependecies: [numpy]", "Did you mean `dependencies`?"),
        ("dependencies:\n- python: 3.12", "env.yml:2: write a package like"),
        ("dependencies: [numpy]\nvariables: {A B: 1}", "env.yml:2: 'A B' cannot be the name"),
        ("dependencies: [numpy]\nchannels: [https://example.org/t/abc123/x]", "holds a token"),
        ("dependencies:\n- pip:\n  - flash-attn --no-build-isolation", "env.yml:3: pip does not take --no-build"),
        ("dependencies: [{pip: [-r gone.txt]}]", "gone.txt does not exist"),
    ],
)
def test_mistakes_in_an_environment_file(tmp_path, text, said):
    (tmp_path / "env.yml").write_text(text)
    with pytest.raises(InputError) as raised:
        read_conda_source(tmp_path / "env.yml")
    assert said in str(raised.value)


def test_requirements_that_include_themselves(tmp_path):
    (tmp_path / "a.txt").write_text("-r a.txt")
    with pytest.raises(InputError, match="leads back to itself"):
        read_requirements(tmp_path / "a.txt", [tmp_path])


@pytest.mark.parametrize(
    ("line", "local"),
    [
        ("libs/pkg[a, b]", ("libs/pkg", "[a,b]", False)),
        ("./libs/pkg/ ; python_version > '3'", ("libs/pkg", "", False)),
        ("--editable=libs/pkg", ("libs/pkg", "", True)),
        ("-e 'libs/my pkg'", ("libs/my pkg", "", True)),
        ("-e file:libs/pkg#egg=pkg[a]", ("libs/pkg", "[a]", True)),
        ("pkg[a] @ file://ROOT/libs/my%20pkg", ("libs/my pkg", "[a]", False)),
        (".[dev]", (".", "[dev]", False)),
        ("wheels/b.whl", ("wheels/b.whl", "", False)),
        ("libs", None),
        ("x @ https://example.org/x.whl", None),
        ("git+ssh://git@example.org/x.git@v1#subdirectory=a", None),
        ("torch==2.1 -f https://example.org/wheels", None),
        ("--find-links wheels/", None),
        ("six ; platform_release != '5/4'", None),
    ],
)
def test_local_packages_in_requirements(tmp_path, line, local):
    for name in ("setup.py", "libs/pkg/setup.py", "libs/my pkg/pyproject.toml", "wheels/b.whl", "requirements/a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (file := tmp_path / "requirements/a.txt").write_text(line.replace("ROOT", str(tmp_path)))
    asked = read_requirements(file, [file.parent, tmp_path])
    found = [(str(package.path.relative_to(tmp_path)), package.extras, package.is_editable) for package in asked.local]
    for_pip = line.replace("--find-links wheels/", "--find-links ../wheels")  # pip runs in the file's folder.
    assert (found, asked.lines) == (([local], []) if local else ([], [for_pip]))
    assert len(list(wheel_folder_states(asked, file.parent))) == line.startswith("--find-links")

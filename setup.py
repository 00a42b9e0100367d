from pathlib import Path

from setuptools import find_packages, setup

# Bare `trainers` and `inference` would collide with other packages, so they install under autoseg.
MAPPED = ["experiment_planning", "inference", "trainers"]
COMMANDS = [
    "plan_and_preprocess", "train", "predict", "evaluate", "compare", "convert", "export",
    "reproduce", "demo",
]  # fmt: skip
EXTRAS = {
    "dicom": ["pydicom>=3.0", "highdicom>=0.28"],
    "onnx": ["onnx>=1.17", "onnxscript>=0.3", "onnxruntime>=1.20"],
    "tensorboard": ["tensorboard>=2.16"],
    "slurm": ["submitit>=1.5"],
}
EXTRAS["test"] = [
    *(requirement for extra in EXTRAS.values() for requirement in extra),
    "pytest", "pytest-xdist", "monai", "scikit-learn", "playwright",
]  # fmt: skip
EXTRAS["dev"] = [*EXTRAS["test"], "ruff", "mypy", "import-linter"]

setup(
    name="autoseg",
    version="0.1.0",
    description="Self-configuring segmentation of CT and MR scans",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["autoseg", "autoseg.*"]),
        *(f"autoseg.{p}" for p in find_packages(include=[f"{name}*" for name in MAPPED])),
    ],
    package_dir={"autoseg": "autoseg", **{f"autoseg.{name}": name for name in MAPPED}},
    package_data={"": ["py.typed", "templates/*", "*.json"]},
    install_requires=[
        "torch>=2.10",
        "numpy>=2.0",
        "scipy>=1.13",
        "nibabel>=5.3",
        "SimpleITK>=2.4",
        "scikit-image>=0.24",
        "batchgenerators>=0.25",
        "connected-components-3d>=3.20",
        "edt>=3.0",
        "isal>=1.7",
        "xxhash>=3.4",
        "threadpoolctl>=3.5",
        "safetensors>=0.4",
        "pydantic>=2.8",
        "filelock>=3.16",
        "psutil>=6.0",
        "matplotlib>=3.9",
        "pillow>=10.4",
        "tifffile>=2024.8",
        "imagecodecs>=2024.6",
        "jinja2>=3.1",
        "tqdm>=4.66",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": [f"autoseg_{c} = autoseg.cli.{c}:main" for c in COMMANDS]},
)

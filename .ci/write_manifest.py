"""Writes the manifest by which lsaccel tells a toolkit's released source from an edited copy.

    python .ci/write_manifest.py transformers 5.17.0=FOLDER 5.18.0=FOLDER ...

Each folder holds the package of one release, as `uv pip install --no-deps --target FOLDER` leaves it. What the manifest
has already stays, so a new release is added alone.
"""

import argparse
import json
from pathlib import Path

from lsaccel.engine.checks import sources

FAMILIES = (
    *("bart", "blenderbot", "m2m_100", "marian", "mbart", "mt5", "pegasus", "plbart"),
    *("speech_encoder_decoder", "speech_to_text", "t5", "trocr", "umt5", "vision_encoder_decoder", "whisper"),
)
# For transformers' other files, only an installation's own record vouches.
FILES = {
    "fairseq": ("**/*.py",),
    "transformers": (
        *("activations.py", "cache_utils.py", "masking_utils.py", "modeling_layers.py", "modeling_utils.py"),
        *("pytorch_utils.py", "trainer.py", "trainer_pt_utils.py", "trainer_seq2seq.py", "trainer_utils.py"),
        *("distributed/fsdp.py", "modeling_outputs.py", "trainer_optimizer.py"),
        *(f"generation/{name}.py" for name in ("configuration_utils", "logits_process", "stopping_criteria", "utils")),
        *(f"integrations/{name}.py" for name in ("deepspeed", "fsdp", "hub_kernels", "sdpa_attention")),
        *(f"utils/{name}.py" for name in ("__init__", "deprecation", "generic", "import_utils", "output_capturing")),
        *(f"models/{family}/modeling_{family}.py" for family in FAMILIES),
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package", choices=FILES)
    parser.add_argument("releases", nargs="+", metavar="VERSION=FOLDER")
    arguments = parser.parse_args()
    path = Path(sources.__file__).with_name("manifests") / f"{arguments.package}.json"
    empty = {"archived": arguments.package == "fairseq", "versions": [], "modules": {}}
    manifest = json.loads(path.read_text()) if path.is_file() else empty
    for version, folder in (release.split("=", 1) for release in arguments.releases):
        manifest["versions"] = sorted({*manifest["versions"], version})
        root = Path(folder, arguments.package)
        for file in (each for pattern in FILES[arguments.package] for each in root.glob(pattern)):
            if "examples" in file.relative_to(root).parts:
                continue
            module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            digests = {binding.digest() for binding in sources.Source(file, module)}
            manifest["modules"][module] = " ".join(sorted(digests.union(manifest["modules"].get(module, "").split())))
    path.write_text(json.dumps(manifest, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()

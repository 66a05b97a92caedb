"""A real Python environment with a STAND-IN for TensorRT-LLM: its metadata, and one script."""

import venv


def stand_in_environment(folder, version, program="", header="#!{python}", name="trtllm-build"):
    """Returns the script. The package ends any Python that imports it."""
    venv.create(folder, symlinks=True)
    if version:
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "tensorrt_llm.py").write_text("raise SystemExit('it must not be imported')")
        metadata = packages / f"tensorrt_llm-{version}.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    script = folder / "bin" / name
    script.write_text(f"{header.format(python=folder / 'bin' / 'python')}\n{program}")
    script.chmod(0o755)
    return script

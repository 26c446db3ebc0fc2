"""The archive of a check: summary.json, a directory of results for each sweep, and logs/."""

import io
import json
import tarfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.executor import StepResult, read_audit
from kvbench.errors import BadInput
from kvbench.results.folder import write_whole

FORMAT = 1
SUMMARY_NAME = "summary.json"
SUMMARY_FIELDS = {"machine": dict, "steps": dict, "audits": dict}


def create_summary(output_directory: Path, machine: dict[str, Any], results: list[StepResult]) -> dict[str, Any]:
    audits = [read_audit(output_directory, result.name) for result in results if result.group == "verify"]
    return {
        "format": FORMAT,
        "machine": machine,
        "steps": {result.name: asdict(result) for result in results},
        "audits": {audit["impl"]: audit for audit in audits if audit},
    }


def write_summary(directory: Path, summary: dict[str, Any]) -> None:
    write_whole(directory / SUMMARY_NAME, f"{json.dumps(summary, indent=2)}\n".encode())


def read_summary(directory: Path) -> dict[str, Any]:
    try:
        summary = json.loads((directory / SUMMARY_NAME).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise BadInput(f"{SUMMARY_NAME} is missing or is not JSON: {error}") from None
    if not isinstance(summary, dict) or summary.get("format") != FORMAT:
        raise BadInput(f"{SUMMARY_NAME} is not a gpu-check summary in format {FORMAT}")
    for key, value_type in SUMMARY_FIELDS.items():
        if not isinstance(summary.get(key), value_type):
            raise BadInput(f"{SUMMARY_NAME} has no {key} object")
    return summary


def write_archive(path: Path, output_directory: Path) -> None:
    """Replace `path` atomically, so that a kill leaves the previous complete archive."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1) as archive:
        archive.add(output_directory, ".")
    write_whole(path, buffer.getvalue())


def extract_archive(path: Path, directory: Path) -> None:
    try:
        with tarfile.open(path) as archive:
            archive.extractall(directory, filter="data")
    except (tarfile.TarError, EOFError) as error:
        raise BadInput(f"{path} is not a complete gpu-check archive: {error}") from None

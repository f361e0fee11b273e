"""Checks that limits work on this machine, and says how to cure what does not.

It proves a small limit by crossing it, on each GPU that has room for one now, and tries the `python` on PATH.
It exits 1 if a check failed.
Attach its --json to a bug report: that holds no job's command line or token.
"""

import argparse
import importlib.metadata
import os
import platform
import sys
import textwrap

import gpuquota
from gpuquota.cli.checks import machine, path_python, product
from gpuquota.cli.checks.finding import Finding
from gpuquota.cli.output import plain, print_json
from gpuquota.cli.views.table import Style
from gpuquota.quota import claims
from gpuquota.quota.errors import NotPermitted
from gpuquota.quota.messages import STATUS_SCHEMA

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": "dim"}
_PACKAGES = ("cuda-bindings", "nvidia-ml-py", "pyzmq", "msgspec", "torch")
_VARIABLES = ("GPUQUOTA_", "CUDA_VISIBLE", "CUDA_MPS", "CUDA_DEVICE", "CUDA_MODULE", "LD_", "PYTORCH_")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="with versions and settings, for a bug report")


def main(options: argparse.Namespace) -> int:
    if any(name.startswith(claims.VARIABLE_PREFIX) for name in os.environ):  # it would use the pod's memory
        raise NotPermitted(claims.NOT_FROM_A_POD)
    style, findings = Style.of(sys.stdout), []
    proof = product.Proof()
    for finding in machine.findings():
        findings.append(finding)
        if not options.json:
            _show(finding, style)
    is_usable = not any(
        finding.status == "failed" and finding.check in ("driver", "NVML") for finding in findings
    )
    for finding in proof.findings(is_usable):
        findings.append(finding)
        if not options.json:
            _show(finding, style)
    failures = sum(finding.status == "failed" for finding in findings)
    if options.json:
        gpus = proof.status.gpus if proof.status else None
        print_json(
            {"schema": STATUS_SCHEMA, "ok": not failures, "checks": findings, "gpus": gpus, **_setting()}
        )
    else:
        print(f"\n{failures} of {len(findings)} checks failed." if failures else f"\n{_verdict(findings)}")
    return int(failures > 0)


def _verdict(findings: list[Finding]) -> str:
    if any(finding.check == path_python.CHECK and finding.status == "warning" for finding in findings):
        return "Do not count on GPUQUOTA_LIMIT with the python on PATH: see its warning above."
    return "No check failed."


def _show(finding: Finding, style: Style) -> None:
    lines = textwrap.wrap(plain(finding.detail), 56, break_long_words=False, break_on_hyphens=False)
    if finding.cure:
        lines += textwrap.wrap(
            plain(f"Cure: {finding.cure}"), 56, break_long_words=False, break_on_hyphens=False
        )
    status = style.paint(f"{finding.status:<8}", _COLOURS[finding.status])
    print(f"{status}{finding.check:<16}" + f"\n{'':24}".join(lines), flush=True)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _setting() -> dict[str, object]:
    return {
        "version": gpuquota.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "packages": {name: _version(name) for name in _PACKAGES},
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(_VARIABLES) and name != "GPUQUOTA_JOB"
        },
    }

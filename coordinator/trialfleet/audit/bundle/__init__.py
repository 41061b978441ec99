"""Bundles: one zip file with all that is recorded of a run. docs/audit.md defines the format."""

from trialfleet.audit.bundle.reader import read_bundle
from trialfleet.audit.bundle.writer import write_bundle

__all__ = ["read_bundle", "write_bundle"]

"""Showing a trace file: as a page, and as a timeline for Perfetto."""

from ebbtide._report.page import render_page
from ebbtide._report.perfetto import render_timeline

__all__ = ["render_page", "render_timeline"]

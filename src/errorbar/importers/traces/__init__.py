"""Read OpenTelemetry GenAI spans as traces."""

from errorbar.importers.traces.assembly import ProductionTrace, TraceExport, read_traces

__all__ = ["ProductionTrace", "TraceExport", "read_traces"]

"""Worker processes, clocks and gauges, for any benchmark."""

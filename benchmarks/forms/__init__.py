"""The benchmark group `forms`: scatters, scans, selection, random numbers and bits."""

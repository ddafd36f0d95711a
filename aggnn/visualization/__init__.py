"""Drawing of scene graphs, and the HTML evaluation report."""

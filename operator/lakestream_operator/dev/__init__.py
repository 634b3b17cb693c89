"""`lakestream dev`: a whole cluster in one process, driven by a folder of manifests."""

"""Resources in; Kubernetes objects, engine state and problems out. No I/O."""

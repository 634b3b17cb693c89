"""Works out the Kubernetes objects, engine state and conditions that resources call for. No I/O."""

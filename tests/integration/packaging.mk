.PHONY: package-check

package-check: .venv/.dev  ## Build a wheel from the sdist, install it elsewhere and run the demo
	tests/integration/package-check.sh

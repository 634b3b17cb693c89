"""The custom resources. The CRDs and the field reference are generated from them."""

# One image for the operator and every role. Pods have a read-only root and cannot write .pyc
# files, so everything is byte-compiled here.

FROM python:3.13-slim AS dependencies
COPY requirements.txt /tmp/
RUN pip install --no-cache-dir --target /tmp/uv uv \
 && /tmp/uv/bin/uv pip install --system --no-cache --compile-bytecode -r /tmp/requirements.txt \
 && python -m compileall -q -j 0 -x '/(site-packages|test|idlelib)/' /usr/local/lib/python3.13 \
 && rm -rf /tmp/*

FROM python:3.13-slim AS build
RUN apt-get update \
 && apt-get install -y --no-install-recommends gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/* \
 && pip install --no-cache-dir 'setuptools>=77' 'Cython>=3.1'
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY engine engine
COPY operator operator
COPY examples examples
RUN pip install --no-cache-dir --no-deps --no-build-isolation --root /package .

FROM dependencies
COPY --from=build /package /
USER 65532:65532
ENV USER=lakestream HOME=/tmp PYTHONUNBUFFERED=1
EXPOSE 8080 9090 9092 9094
ENTRYPOINT ["lakestream"]

# predict and serve, on the CPU. docs/install.md shows how to run it.
FROM docker.io/library/python:3.11-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
RUN python -m venv /opt/nodulenet
ENV PATH=/opt/nodulenet/bin:$PATH
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0 && pip install --no-cache-dir "setuptools>=77"
WORKDIR /source
COPY pyproject.toml setup.py README.md LICENSE ./
COPY csrc csrc
COPY nodulenet nodulenet
RUN pip install --no-cache-dir --no-build-isolation ".[serve]"
RUN cd / && NODULENET_OPS=compiled nodulenet info

FROM docker.io/library/python:3.11-slim
COPY --from=build /opt/nodulenet /opt/nodulenet
ENV PATH=/opt/nodulenet/bin:$PATH HOME=/tmp
USER 10001
EXPOSE 8080 11112
ENTRYPOINT ["nodulenet"]

# Any base with Python 3.11 or later and its venv module will do.
ARG BASE_IMAGE=docker.io/library/python:3.13-slim

FROM ${BASE_IMAGE} AS build
RUN python3 -m venv /opt/deviced
COPY pyproject.toml README.md LICENSE /source/
COPY client /source/client
COPY server /source/server
# For NVIDIA's cards: --build-arg EXTRAS=cuda,onnx-gpu. CUDA's libraries come as wheels, and the
# driver from the host, by `docker run --gpus all`.
ARG EXTRAS=onnx
RUN /opt/deviced/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM ${BASE_IMAGE}
RUN useradd --system --uid 10001 --create-home deviced
COPY --from=build /opt/deviced /opt/deviced
ENV PATH=/opt/deviced/bin:$PATH
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /home/deviced

# The private socket is always served, for the health check and for `docker exec ... deviced`.
# Arguments add to it, as in: --listen 0.0.0.0:7411
ENV DEVICED_ADDRESS=unix:/home/deviced/server.sock
EXPOSE 7411
HEALTHCHECK --interval=30s --timeout=10s --start-period=10s CMD ["deviced", "devices"]
ENTRYPOINT ["deviced-server", "--listen", "unix:/home/deviced/server.sock"]

// A matrix product on a sub-stream, from protos/ alone.
//
//   npm install && node matmul.js unix:PATH [DEVICE]

import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const [address, deviceName = "cpu:0"] = process.argv.slice(2);
if (!address) {
  console.error("usage: node matmul.js unix:PATH|HOST:PORT [DEVICE]");
  process.exit(2);
}

// The client chooses its handles: any numbers but 0.
const [STREAM, SUB_STREAM, MATRIX, PRODUCT] = [1, 2, 3, 4];

const files = ["device", "executor", "lease", "queue", "stream"].map((x) => `deviced/v1/${x}.proto`);
const { v1 } = grpc.loadPackageDefinition(
  protoLoader.loadSync(files, {
    includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
    longs: String, // A device's incarnation does not fit in a Number.
  }),
).deviced;

// On TCP each call needs the token. Beyond loopback, use credentials.createSsl too.
const metadata = new grpc.Metadata();
if (process.env.DEVICED_TOKEN) metadata.set("authorization", `Bearer ${process.env.DEVICED_TOKEN}`);
const channel = new grpc.Channel(address, grpc.credentials.createInsecure(), {});

function call(service, method, request) {
  const stub = new v1[service](address, null, { channelOverride: channel });
  return promisify(stub[method].bind(stub))(request, metadata);
}

function squaring(executorId) {
  const spec = { shape: [2, 2], dtype: "DATA_TYPE_FLOAT32" };
  const data = Buffer.from(Float32Array.of(1, 2, 3, 4).buffer);
  // With no `sequence`, a batch takes the next number.
  return {
    executorId,
    primitives: [{ primitiveDescriptor: { op: { name: "matmul", operands: [{ array: spec }, { array: spec }] } } }],
    commands: [
      { stream: SUB_STREAM, upload: { array: MATRIX, spec, data } },
      { stream: SUB_STREAM, run: { primitive: 0, inputs: [MATRIX, MATRIX], outputs: [PRODUCT] } },
    ],
    query: { read: { array: PRODUCT } },
  };
}

try {
  const { device } = await call("DeviceService", "LookupDevice", { name: deviceName });
  const { executor } = await call("ExecutorService", "GetOrCreateExecutor", { device: device.name });
  const { leaseId } = await call("LeaseService", "CreateLease", { name: "matmul.js" });
  const scope = { leaseId, executorId: executor.id };

  await call("StreamService", "CreateStream", { scope, stream: STREAM });
  const loan = { scope, stream: STREAM, subStream: SUB_STREAM };
  await call("StreamService", "CreateSubStream", loan);
  const { answer } = await call("QueueService", "Enqueue", { leaseId, batch: squaring(executor.id) });
  await call("StreamService", "ReturnSubStream", loan);
  await call("LeaseService", "CloseLease", { leaseId });

  // The bytes lie within a larger buffer, and may not be aligned there, so they are copied first.
  const values = new Float32Array(Uint8Array.from(answer.data).buffer);
  console.log(device.name, answer.spec.shape.join("x"), values.join(" "));
} catch (error) {
  console.error(error.metadata?.get("deviced-reason")[0] ?? "", error.details ?? error);
  process.exitCode = 1;
} finally {
  channel.close();
}

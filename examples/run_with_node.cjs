// Run a fused text encoder in Node, and print the first token's vector.
// onnxruntime-node cannot load custom operators, so fuse for the stock target.
//
// npm install --ignore-scripts onnxruntime-node
// onnx-fuser fuse exported/ fused/ --fast --target onnxruntime
// node examples/run_with_node.cjs fused/model.onnx 101 7592 102

const ort = require("onnxruntime-node");

async function main(model, ...ids) {
  const session = await ort.InferenceSession.create(model);
  const row = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, ids.length]);
  const inputs = {
    input_ids: row(ids),
    attention_mask: row(ids.map(() => 1)),
    token_type_ids: row(ids.map(() => 0)),
  };
  const outputs = await session.run(inputs);
  const { data, dims } = outputs[session.outputNames[0]];
  console.log(JSON.stringify(Array.from(data.slice(0, dims.at(-1)))));
}

main(...process.argv.slice(2));

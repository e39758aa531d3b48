module.exports = () =>
  ["milk", "rice"].map((topic) => ({
    vars: { case: topic, topic },
    assert: [{ type: "contains", value: "milk" }],
  }));

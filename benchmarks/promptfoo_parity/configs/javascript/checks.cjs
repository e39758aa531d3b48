module.exports.names = (output, context) => output.includes(context.vars.wanted);

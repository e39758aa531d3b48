module.exports = (name, prompt, vars) => ({ output: `${name} of ${vars.case}` });

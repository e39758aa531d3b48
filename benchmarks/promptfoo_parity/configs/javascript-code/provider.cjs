module.exports = class DataProvider {
  id = () => "data";
  callApi = async (prompt, context) => ({ output: { prompt, topic: context.vars.topic } });
};

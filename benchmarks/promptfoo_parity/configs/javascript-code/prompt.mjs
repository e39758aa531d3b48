export default ({ vars }) => `About ${vars.topic}, {{case}}`;

import { Options, decorate } from "./decorate";

export default class TypedProvider {
  private options: Options;

  constructor(options: Options) {
    this.options = options;
  }

  id(): string {
    return "typed";
  }

  async callApi(prompt: string) {
    if (prompt.includes("BREAK")) return { error: "refused" };
    return { output: decorate(prompt, this.options), metadata: { source: "typed" } };
  }
}

export interface Options {
  config: { marker: string };
}

export const decorate = (text: string, options: Options): string => text + options.config.marker;

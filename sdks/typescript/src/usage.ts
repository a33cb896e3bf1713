/** What providers count that the frameworks leave out of their own figures. */

/** The counts of a neutral reply. */
export interface Usage {
  readonly model?: string | undefined;
  readonly input?: number | undefined;
  readonly output?: number | undefined;
  readonly total?: number | undefined;
  readonly cache_read?: number | undefined;
  readonly cache_write?: number | undefined;
  readonly cache_write_1h?: number | undefined;
  readonly input_audio?: number | undefined;
  readonly output_audio?: number | undefined;
}

/** A provider's own account of a reply. The total and the details are OpenAI's, and the rest Anthropic's. */
interface Raw {
  readonly type?: string;
  readonly model?: string;
  readonly total_tokens?: number;
  readonly prompt_tokens_details?: { readonly audio_tokens?: number } | null;
  readonly completion_tokens_details?: { readonly audio_tokens?: number } | null;
  readonly input_tokens?: number;
  readonly output_tokens?: number;
  readonly cache_read_input_tokens?: number;
  readonly cache_creation_input_tokens?: number;
  readonly cache_creation?: { readonly ephemeral_1h_input_tokens?: number };
  readonly iterations?: readonly Raw[];
}

/** The neutral counts of hosted tools that have a fee, by the names that providers give them. */
const FEES = { web_searches: /web_search/, file_searches: /file_search/, code_executions: /code_interpreter/ };

/**
 * The usage of a neutral reply, from what the framework has `counted`, the provider's own `account` if that was kept,
 * and the names of the `hosted` tools that the provider has called.
 */
export function usageOf(counted: Usage, account: unknown, hosted: string[]): { usage: object; more_usage: Usage[] } {
  const raw = (account ?? {}) as Raw;
  const fees = Object.entries(FEES).map(([name, test]) => [name, hosted.filter((it) => test.test(it)).length] as const);
  // Anthropic leaves these out of its totals, and each framework has its own way to add them or not.
  const apart = (raw.iterations ?? []).filter((it) => it.type === "compaction" || it.type === "advisor_message");
  const audio = {
    input_audio: raw.prompt_tokens_details?.audio_tokens,
    output_audio: raw.completion_tokens_details?.audio_tokens,
  };
  const own = apart.length ? anthropic(raw) : { ...audio, ...counted, total: counted.total ?? raw.total_tokens };
  const usage = { ...own, cache_write_1h: raw.cache_creation?.ephemeral_1h_input_tokens, ...Object.fromEntries(fees) };
  return { usage, more_usage: apart.map(anthropic) };
}

function anthropic(raw: Raw): Usage {
  const [cache_read, cache_write] = [raw.cache_read_input_tokens ?? 0, raw.cache_creation_input_tokens ?? 0];
  return {
    model: raw.model,
    input: (raw.input_tokens ?? 0) + cache_read + cache_write,
    output: raw.output_tokens,
    cache_read,
    cache_write,
    cache_write_1h: raw.cache_creation?.ephemeral_1h_input_tokens,
  };
}

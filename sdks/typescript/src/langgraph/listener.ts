/** Hearing what LangChain tells only its callbacks: whether a reply was streamed, and why a stream ended. */

import { BaseCallbackHandler } from "@langchain/core/callbacks/base";
import { registerConfigureHook, setContextVariable } from "@langchain/core/context";
import type { ChatGeneration, LLMResult } from "@langchain/core/outputs";
import { AsyncLocalStorageProviderSingleton } from "@langchain/core/singletons";

export interface Heard extends Partial<ChatGeneration> {
  readonly wasStreamed?: boolean;
}

export class Listener extends BaseCallbackHandler {
  override awaitHandlers = true;
  override raiseError = true;
  readonly #streaming = new Set<string>();

  /** `ended` is told of each reply, by the id of its request. */
  constructor(
    readonly name: string,
    readonly ended: (heard: Heard, run: string) => unknown,
  ) {
    super();
  }

  /** Listens to all that `body` starts. Among a config's callbacks it would miss a call that is given others. */
  around<T>(body: () => T): T {
    const storage = AsyncLocalStorageProviderSingleton.getInstance();
    return storage.run(storage.getStore(), () => {
      registerConfigureHook({ contextVar: this.name });
      setContextVariable(this.name, this);
      return body();
    });
  }

  override handleLLMNewToken(_: string, __: unknown, run: string): void {
    this.#streaming.add(run);
  }

  override handleChatModelStreamEvent(_: unknown, run: string): void {
    this.#streaming.add(run);
  }

  override async handleLLMEnd({ generations }: LLMResult, run: string): Promise<void> {
    await this.ended({ ...generations[0]?.[0], wasStreamed: this.#streaming.delete(run) }, run);
  }
}

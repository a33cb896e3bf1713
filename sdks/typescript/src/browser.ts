/**
 * Serving a conversation to a browser's chat client from a route of your own.
 *
 *     export const POST = (request: Request) => aiSdk(rt.conversation("c-7", chat), request);
 *
 * The route must first check that the conversation is this user's. A request that is refused gets a status of 400 or
 * more, and JSON with a `code` and a `detail`.
 */

import type { Relay } from "./native.js";
import { only, refuse, text } from "./options.js";
import { ConversationHandle, type Reply } from "./replies.js";

export interface BrowserOptions {
  /**
   * The name of the user, if they may answer the conversation's approvals and questions. Without it they are not
   * asked, and the response stays open until somebody else has answered.
   */
  readonly by?: string;
}

/** Answers a request from the AI SDK's `useChat`. A GET resumes the latest reply. */
export function aiSdk<S, M, R>(
  conversation: ConversationHandle<S, M, R>,
  request: Request,
  options: BrowserOptions = {},
): Promise<Response> {
  return respond("ai-sdk", conversation, request, options);
}

/** Answers a request from an AG-UI client. */
export function agUi<S, M, R>(
  conversation: ConversationHandle<S, M, R>,
  request: Request,
  options: BrowserOptions = {},
): Promise<Response> {
  return respond("ag-ui", conversation, request, options);
}

async function respond<S, M, R>(
  protocol: string,
  conversation: ConversationHandle<S, M, R>,
  request: Request,
  options: BrowserOptions,
): Promise<Response> {
  if (!(conversation instanceof ConversationHandle)) {
    refuse("the conversation", "what rt.conversation(id, chat) gives", conversation);
  }
  if (typeof request?.arrayBuffer !== "function" || request.bodyUsed) {
    refuse("the request", "a standard Request whose body has not been read; read a clone() of it instead", request);
  }
  const { by } = only("a response", options, ["by"]);
  const body = request.method === "GET" ? undefined : new Uint8Array(await request.arrayBuffer());
  const response = await conversation.respond(protocol, body, by === undefined ? by : text("by", by));
  const { status, headers, relay } = response;
  if (!relay) return new Response(response.text || null, { status, headers });

  const reply = conversation.reply(relay.message());
  const [pieces, encoder] = [read(relay, reply), new TextEncoder()];
  const stream = new ReadableStream<Uint8Array>({
    async pull(controller) {
      const { done, value } = await pieces.next();
      if (done) controller.close();
      else controller.enqueue(encoder.encode(value));
    },
    // The client may leave before anything has been read, and so before the turn has a driver.
    cancel() {
      if (reply.id > 0) reply.attendInBackground();
    },
  });
  return new Response(stream, { status, headers });
}

/** While no worker would drive the conversation, this has it driven on the side. That goes on if the client leaves. */
async function* read(relay: Relay, reply: Reply): AsyncGenerator<string, void> {
  let isDriving = false;
  const failures: unknown[] = [];
  for (;;) {
    const { text, isUnattended } = await relay.next(!isDriving);
    if (typeof text !== "string") return;
    if (failures.length > 0) throw failures[0];
    if (isUnattended) {
      isDriving = true;
      reply.attend().then(
        () => (isDriving = false),
        (error: unknown) => failures.push(error),
      );
    }
    yield text;
  }
}

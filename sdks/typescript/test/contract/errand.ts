/** What the TypeScript programs share. The tests that run them are in `sdks/python/tests/contract`. */

import { appendFileSync, existsSync, readFileSync, writeFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import * as ow from "onceward";
import { z } from "zod";

export const settings = JSON.parse(readFileSync("errand.json", "utf8"));
export const budget = settings.usd ? { usd: settings.usd } : undefined;
export const MAX_TOKENS = 500;
export const BANK = { command: settings.bank[0], args: settings.bank.slice(1) };
export const HOSTED_URL = `${settings.url}/mcp`;

const note = (topic: string, fact: unknown) => appendFileSync(`${topic}.jsonl`, `${JSON.stringify(fact)}\n`);

async function until(condition: () => boolean) {
  while (!condition()) await setTimeout(2);
}

/** The framework's context. */
export type Order = { card: unknown; city: string; token: string };
export const newOrder = (): Order => ({ card: "card-A", city: "Rome", token: settings.secret });

function defined<S extends z.ZodRawShape>(
  shape: S,
  run: (input: z.infer<z.ZodObject<S>>, order: Order) => string | Promise<string>,
) {
  return { schema: z.object(shape), run };
}

/** The same tools as in `bank.py` and `errand.py`. */
export const functions = {
  look: defined({ me: z.string(), other: z.string() }, async ({ me, other }) => {
    note("executed", `look ${me}`);
    writeFileSync(`looked-${me}`, "");
    await until(() => existsSync(`looked-${other}`));
    return `${me} saw ${other}`;
  }),
  pay: defined({ cents: z.number() }, async ({ cents }) => {
    note("executed", `pay ${cents}`);
    await until(() => !existsSync("hold"));
    return `paid ${cents}`;
  }),
  wire: defined({ cents: z.number() }, ({ cents }) => {
    note("executed", `wire ${cents}`);
    return `wired ${cents}`;
  }),
  refund: defined({ order: z.string(), cents: z.number() }, ({ order }) => {
    note("executed", `refund ${order}`);
    return `refunded ${order}`;
  }),
  choose: defined({ card: z.string() }, ({ card }, order) => {
    note("executed", `choose ${card}`);
    order.card = card === "unrecordable" ? () => card : card;
    return "chosen";
  }),
  address: defined({ city: z.string() }, ({ city }, order) => {
    note("executed", `address ${city}`);
    order.city = city;
    return "addressed";
  }),
  ship: defined({}, (_, order) => {
    note("executed", `ship ${order.card} ${order.city}`);
    return "shipped";
  }),
};

export const tools = {
  look: "step",
  wire: { effect: { approval: true } },
  refund: {
    effect: {
      once: (input: { order: string }) => input.order,
      approval: (input: { cents: number }) => input.cents >= 100,
    },
  },
  choose: "step",
  ship: {
    effect: {
      approval: (_: object, order: Order) => order.card !== "card-A",
      once: (_: object, order: Order) => order.city,
    },
  },
  ...(settings.mcp && { transfer: { effect: { once: (input: { then: string }) => input.then } } }),
} as const;

/** `run` starts or resumes the run `id` under `budget`, and returns the model's answer. */
export async function main(run: (rt: ow.Runtime, id: string, task: string) => Promise<unknown>) {
  if (settings.price) ow.setPrice(settings.model, settings.price);
  note("ready", true);
  await until(() => readFileSync("ready.jsonl", "utf8").split("\n").length > settings.racers);
  const rt = new ow.Runtime();
  for (const id of settings.runs) {
    const outcome = await run(rt, id, settings.task.replace("ID", id)).then(
      (result) => ({ result: result ?? null }),
      (error) =>
        error instanceof ow.Waiting
          ? { waits: error.waits.map((wait) => wait.kind) }
          : { error: error instanceof ow.OncewardError ? error.code : error.name, message: error.message },
    );
    console.log(JSON.stringify(outcome));
  }
  await rt.close();
}

/**
 * Finding an open database transaction among the clients that an effect is given.
 *
 * An effect that writes through its caller's transaction would be recorded as done, and then be rolled back if the run
 * parked or crashed before the commit. Drivers are known by how they report their state, so none is imported.
 */

import { types } from "node:util";
import { fieldsOf } from "./ignored.js";

/** `pg` has the first. The others are those of `node:sqlite`, Knex and Kysely; better-sqlite3 and MongoDB; TypeORM. */
const REPORTS = ["getTransactionStatus", "isTransaction", "inTransaction", "isTransactionActive"];
/** PostgreSQL's letters mean "in a transaction" and "in one that has failed". */
const OPEN: unknown[] = [true, "T", "E"];

/** A connection may be a field of a context, or be inside a wrapper such as Drizzle's. */
const DEEPEST = 3;
const MOST_SEARCHED = 200;

function isOpen(client: Record<string, unknown>): boolean {
  return REPORTS.some((name) => {
    try {
      const report = client[name];
      return OPEN.includes(typeof report === "function" ? report.call(client) : report);
    } catch {
      // A connection that has been closed may throw.
      return false;
    }
  });
}

export function holdsOpenTransaction(clients: readonly unknown[]): boolean {
  const depths = new Map<object, number>();
  const add = (it: unknown, depth: number): void => {
    // A pool lists connections that others are using, and a proxy may turn any question into a request.
    const isCandidate = Object(it) === it && !types.isProxy(it) && !Array.isArray(it) && !ArrayBuffer.isView(it);
    if (isCandidate && depths.size < MOST_SEARCHED && !depths.has(it as object)) depths.set(it as object, depth);
  };
  for (const it of clients) add(it, 0);
  for (const [client, depth] of depths) {
    if (isOpen(client as Record<string, unknown>)) return true;
    if (depth < DEEPEST) for (const [key, it] of fieldsOf(client)) if (!key.startsWith("_")) add(it, depth + 1);
  }
  return false;
}

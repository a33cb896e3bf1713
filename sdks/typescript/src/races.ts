/**
 * Telling the losers of `Promise.race` and `Promise.any` from calls that nobody has awaited.
 *
 * In an agent's own code these two await each of their promises through an async function with a unique name. That name
 * then shows in the trace of every call that the promise is waiting for. Everywhere else they are Node's own.
 */

import type { Trace } from "./awaiters.js";
import { context, InCall } from "./context.js";
import { shared } from "./copies.js";

/** A promise that is or was in a race, and has not settled. */
export interface Entrant {
  /** How many of its races are undecided. With none, it has lost. */
  races: number;
  /** Whether it has made an effect, so that to give it up could leave something half done. */
  hasActed: boolean;
  /** What the races wait for in its place. They share one, as a second handler would end the trace. */
  standIn: Promise<unknown>;
}

export class Entrants {
  readonly #byName = new Map<string | null, Entrant>();
  readonly #byValue = new Map<unknown, Entrant>();

  get size(): number {
    return this.#byName.size;
  }

  enter(value: unknown): Entrant {
    const known = this.#byValue.get(value);
    if (known) return known;
    const name = `race entrant ${++entered.count}`;
    const standIn = async (): Promise<unknown> => {
      try {
        return await value;
      } finally {
        this.#byName.delete(name);
        this.#byValue.delete(value);
      }
    };
    Object.defineProperty(standIn, "name", { value: name });
    const entrant = { races: 0, hasActed: false, standIn: standIn() };
    this.#byName.set(name, entrant);
    this.#byValue.set(value, entrant);
    return entrant;
  }

  /** Those that are waiting for the traced call. */
  in(trace: Trace): Entrant[] {
    return trace.flatMap((it) => this.#byName.get(it.getFunctionName()) ?? []);
  }
}

const entered = shared("count of entrants", () => ({ count: 0 }));

type Race = (this: unknown, values: Iterable<unknown>) => Promise<unknown>;

function watching(race: Race): Race {
  return function (values) {
    const here = context.getStore();
    if (!here || here instanceof InCall || !here.work || this !== Promise) {
      return race.call(this, values);
    }
    const [{ drive }, work, entrants] = [here, here.work.heir, [] as Entrant[]];
    function* standIns(): Iterable<unknown> {
      for (const value of values) {
        const entrant = drive.entrants.enter(value);
        entrant.races++;
        entrants.push(entrant);
        yield entrant.standIn;
      }
    }
    return race.call(this, standIns()).finally(() => {
      for (const entrant of entrants) entrant.races--;
      work.noteRace();
    });
  };
}

export function watchRaces(): void {
  shared("watched races", () => {
    for (const name of ["race", "any"]) Reflect.set(Promise, name, watching(Reflect.get(Promise, name) as Race));
  });
}

// The benchmark's requests, one on each line of standard input. See ../src/replica.rs.
import { createInterface } from 'node:readline'

export const url = process.env.PGFLEET_BENCH_URL
export const keys = (count) => Array.from({ length: count }, (_, row) => `row-${row}`)

// Runs each request's action, if it has one, and answers with the counts. Exits when the input ends.
export async function serve(actions = {}, counts = {}) {
  for await (const line of createInterface({ input: process.stdin })) {
    const request = JSON.parse(line)
    const [name, argument] = typeof request === 'string' ? [request] : Object.entries(request)[0]
    await actions[name]?.(argument)
    console.log(JSON.stringify(counts))
  }
  process.exit()
}

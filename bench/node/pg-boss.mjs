// pg-boss's side of ../src/peers/pg_boss.rs.
import { PgBoss } from 'pg-boss'
import { keys, serve, url } from './requests.mjs'

const [keyCount, each] = process.argv.slice(2).map(Number)
const QUEUE = 'bench'
const INSERT = { name: 'insert', text: 'INSERT INTO handled (key, number) VALUES ($1, $2)' }
const counts = { handled: 0 }
let drained

const boss = new PgBoss({ connectionString: url, pipeline: true, schedule: false, supervise: false })
boss.on('error', (error) => {
  throw error
})
await boss.start()
await boss.createQueue(QUEUE, { policy: 'key_strict_fifo', partition: true })

async function handle(jobs, tx) {
  await Promise.all(jobs.map(({ data }) => tx.executeSql({ ...INSERT }, [data.key, data.number])))
  counts.handled += jobs.length
}

async function Fill() {
  await drained
  await boss.offWork(QUEUE, { wait: true })
  await boss.deleteAllJobs(QUEUE)
  // Jobs are ordered by their time of creation, so each of a key's needs a transaction of its own.
  for (let number = 1; number <= each; number++) {
    await boss.insert(QUEUE, keys(keyCount).map((key) => ({ singletonKey: key, data: { key, number } })))
  }
  await boss.getDb().executeSql('VACUUM ANALYZE pgboss.job')
}

async function Work(workers) {
  const options = {
    transactional: true,
    localConcurrency: workers,
    batchSize: Math.ceil(keyCount / workers),
    burstWhenBatchFull: true,
    pollingIntervalSeconds: 0.5,
  }
  await boss.work(QUEUE, options, handle)
  // A worker whose batch was not full would otherwise sleep until its next poll.
  drained = boss.drain(QUEUE)
}

await serve({ Fill, Work }, counts)

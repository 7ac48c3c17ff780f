// graphile-worker's side of ../src/peers/graphile_worker.rs.
import { Logger, parseCronItems, run } from 'graphile-worker'
import { keys, serve, url } from './requests.mjs'

const INSERT = { name: 'insert', text: 'INSERT INTO fired (key, due) VALUES ($1, $2)' }

const item = (key) => ({ task: 'fire', match: '* * * * *', identifier: key, payload: { key } })
const fire = ({ key, _cron }, { withPgClient }) => withPgClient((client) => client.query({ ...INSERT }, [key, _cron.ts]))

await run({
  parsedCronItems: parseCronItems(keys(Number(process.argv[2])).map(item)),
  taskList: { fire },
  logger: new Logger(() => (level, message) => level === 'error' && console.error(message)),
  preset: {
    worker: {
      // Its cron calls add_job for each item, which would otherwise be planned anew each time.
      connectionString: `${url}?options=${encodeURIComponent('-c plan_cache_mode=force_generic_plan')}`,
      concurrentJobs: 24,
      maxPoolSize: 25,
      localQueue: { size: 500 },
      completeJobBatchDelay: 0,
      failJobBatchDelay: 0,
    },
  },
})
await serve()

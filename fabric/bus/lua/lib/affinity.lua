-- Prefix affinity: remembers which worker last saw a prompt's prefix, and so probably has it cached.
--
-- A job comes with hashes of ever longer prefixes of its prompt, the last covering all of it. A prompt
-- that extends the whole of an earlier one is the next turn of a conversation, so that cache is its
-- own. Any other match, such as a system prompt, is shared with unrelated jobs. A session is one hash.
local KEY = import 'schema'
local RotatingHash = import 'rotating_hash'
local Worker = import 'workers'

local Affinity = {}

-- The worker with the longest prefix of this job's prompt, and whether that cache is the job's own.
function Affinity.find(job)
  local hashes = job.spec.prefix_hashes
  if not hashes then return nil end
  local found = RotatingHash.get(KEY.affinity, hashes)
  for i = #hashes, 1, -1 do
    local id, whole = string.match(found[i] or '', '^(%w+)(%+?)$')
    if id then return Worker.get(id), job.spec.session or (whole == '+' and i < #hashes) end
  end
end

function Affinity.record(job, worker)
  local LIFETIME = 600000
  local hashes = job.spec.prefix_hashes
  if not hashes then return end
  local fields = {}
  for i, hash in ipairs(hashes) do
    fields[2 * i - 1], fields[2 * i] = hash, i == #hashes and worker.id .. '+' or worker.id
  end
  RotatingHash.set(KEY.affinity, fields, LIFETIME)
end

return Affinity

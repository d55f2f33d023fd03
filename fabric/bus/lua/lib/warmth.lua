-- Remembers which worker last saw a prompt's prefix, and so is likely to have it cached.
--
-- A job has marks: hashes of ever longer prefixes of its prompt, the last being all of it. A prompt
-- that extends the whole of an earlier one is the next turn of a conversation, and that cache is its
-- own. Any other match, such as a system prompt, is shared with strangers. A session is one mark.
--
-- warm, warm:old   hashes: mark -> worker, with a '+' if it was a whole prompt. When the first is
--                  full it replaces the second, and both expire, which bounds them with no upkeep.
--#include workers

local Warmth = {}
local WARM_FOR = 600000

-- The worker with the longest prefix of this job's prompt, and whether the prefix is the job's own.
function Warmth.find(job)
  local marks = job.spec.marks
  if not marks then return nil end
  local found = RotatingHash(P .. 'warm').get(marks)
  for i = #marks, 1, -1 do
    local id, whole = string.match(found[i] or '', '^(%w+)(%+?)$')
    if id then return Worker.get(id), job.spec.session or (whole == '+' and i < #marks) end
  end
end

function Warmth.note(job, worker)
  local marks, fields = job.spec.marks, {}
  if not marks then return end
  for i, mark in ipairs(marks) do
    fields[2 * i - 1], fields[2 * i] = mark, i == #marks and worker.id .. '+' or worker.id
  end
  RotatingHash(P .. 'warm').set(fields, WARM_FOR)
end

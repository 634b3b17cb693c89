import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.kstream.TableJoined;
import org.apache.kafka.streams.kstream.TimeWindows;

/** Makes every kind of internal topic, and runs until its standard input ends. */
public class Counting {
    public static void main(String[] arguments) throws Exception {
        var builder = new StreamsBuilder();
        var words = builder.<String, String>stream("words");
        var byWord = words.groupBy((key, word) -> word);
        var counts = byWord.count(Materialized.as("counts")).mapValues(Object::toString);
        byWord.windowedBy(TimeWindows.ofSizeWithNoGrace(Duration.ofHours(1))).count();
        var latest = words.toTable();
        latest.join(counts, word -> word, (word, count) -> count).toStream().to("counted");
        latest.join(counts, word -> word, (word, count) -> count, TableJoined.as("named"));

        var config = new Properties();
        config.put("application.id", "app");
        config.put("bootstrap.servers", arguments[0]);
        config.put("state.dir", arguments[1]);
        config.put("default.key.serde", Serdes.StringSerde.class);
        config.put("default.value.serde", Serdes.StringSerde.class);
        config.put("commit.interval.ms", 100);
        try (var streams = new KafkaStreams(builder.build(), config)) {
            streams.start();
            System.in.read();
        }
    }
}

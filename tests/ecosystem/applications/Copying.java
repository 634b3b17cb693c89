import java.util.Map;
import org.apache.spark.sql.SparkSession;

/** Copies topics with Structured Streaming, until a query fails. */
public class Copying {
    static void copy(SparkSession spark, String servers, String topic, Map<String, String> options)
            throws Exception {
        spark.readStream().format("kafka")
            .option("kafka.bootstrap.servers", servers)
            .option("subscribe", topic)
            .option("startingOffsets", "earliest")
            .options(options)
            .load()
            .select("key", "value")
            .writeStream().format("kafka")
            .option("kafka.bootstrap.servers", servers)
            .option("topic", topic + "-copy")
            .option("checkpointLocation", topic)
            .start();
    }

    public static void main(String[] arguments) {
        try {
            var spark = SparkSession.builder().getOrCreate();
            copy(spark, arguments[0], "orders", Map.of());
            copy(spark, arguments[0], "payments", Map.of("kafka.isolation.level", "read_committed"));
            spark.streams().awaitAnyTermination();
        } catch (Exception error) {
            error.printStackTrace();
        }
        System.exit(1);
    }
}
